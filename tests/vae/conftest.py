import pytest
import torch
from vae_toys import Graphs

from torchqual.recipes.vae.vae3d import SWITCH


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    torch.compiler.reset()
    with torch.no_grad():
        yield Graphs()
