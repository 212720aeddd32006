import pytest


@pytest.fixture
def host_cuda(host_gpu, monkeypatch):
    """A HostGpu that torch takes for its CUDA device."""
    pytest.importorskip("torch")
    import host_torch

    host_torch.install(monkeypatch, device := host_gpu())
    yield device
    host_torch.forget()


@pytest.fixture(params=["host", pytest.param("real", marks=pytest.mark.gpu)])
def any_cuda(request):
    pytest.importorskip("torch")
    return request.getfixturevalue("host_cuda" if request.param == "host" else "real_gpu")
