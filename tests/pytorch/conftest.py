def pytest_configure(config):
    config.addinivalue_line("markers", "torch_slow: needs PyTorch; run by `make test-torch`")
