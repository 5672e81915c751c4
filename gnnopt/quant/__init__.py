"""Quantised inference, after QGTC (Wang, Feng and Ding, PPoPP 2022)."""
