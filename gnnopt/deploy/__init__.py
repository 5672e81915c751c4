"""One file that holds a model's program, weights and kernels.

    writing    capturing -> arguments, results -> building -> encoding -> archive
    loading    archive -> decoding -> binding, machines

The second row imports none of capture, the passes or the printers, so a file opens in a fraction of a second.
"""
