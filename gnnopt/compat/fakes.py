"""Tensors that have a shape and no data."""

from torch._subclasses import fake_tensor

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DynamicOutputShapeException = fake_tensor.DynamicOutputShapeException
is_fake = fake_tensor.is_fake
