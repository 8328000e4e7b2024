import pytest
import torch

from ops.install import install_operators
from tests.support.jobs import compose_settings
from tests.support.tiny_models import load_stock


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("preset", ["eager", "portable"])
@pytest.mark.parametrize("name", ["qwen2", "llama_tied"])
def test_a_packed_sample_does_not_see_its_neighbour(model_folder, name, preset, training):
    stock, model = load_stock(model_folder(name)), load_stock(model_folder(name)).train(training)
    install_operators(model, compose_settings(f"ops_implementation={preset}").ops_implementation)
    second = torch.arange(20, 32)[None]
    packed = model(
        torch.cat([torch.arange(50, 59)[None], second], 1),
        position_ids=torch.cat([torch.arange(9), torch.arange(12)])[None],
        sample_lengths=[9, 12],
        use_cache=False,
    )
    torch.testing.assert_close(packed.logits[:, 9:], stock(second).logits)
    assert stock.config._attn_implementation == "eager"


def test_attention_refuses_to_guess_where_samples_end(model_folder):
    model = load_stock(model_folder("qwen3"))
    install_operators(model, compose_settings().ops_implementation)
    with pytest.raises(RuntimeError, match="packed samples"):
        model(torch.arange(5)[None])
