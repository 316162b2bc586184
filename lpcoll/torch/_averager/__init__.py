"""Local SGD and DiLoCo: ranks train alone, and now and then agree on the weights."""
