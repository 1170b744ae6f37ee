"""qkernels.torch: what is swapped, what is left alone, and what the layers survive."""

import copy
import io
import pickle

import pytest
from reference import kl_divergence
from support import assert_runs
from texts import PARAGRAPHS

torch = pytest.importorskip("torch")
nn = torch.nn

from qkernels.torch import Linear, _calibration, quantize  # noqa: E402

IDS = torch.tensor([[0, 3, 49, 7]])


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(50, 64, padding_idx=0)
        self.body = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Dropout(0), nn.Linear(96, 64))
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.body(self.table(ids)))


def assert_near(got, want, tolerance=0.03):
    assert got.dtype == want.dtype
    assert (got - want).float().norm() < tolerance * want.float().norm()


def test_importing_qkernels_does_not_import_torch():
    assert_runs("import sys; assert 'torch' not in sys.modules")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_model_keeps_its_results_and_its_ties(dtype, threads):
    torch.set_num_threads(threads)
    ids = IDS.repeat(50, 1)
    want = Tied().to(dtype)(ids)
    for model in (quantize(Tied().to(dtype)), quantize(Tied()).to(dtype)):
        assert_near(model(ids), want)
        with torch.no_grad():
            assert torch.equal(model(ids), model(ids[:1]).expand_as(want))
        assert model.head._matrix is model.table._matrix
        assert not model.table(IDS)[0, 0].any()
    assert repr(model).count("Quantized") == 4


def test_outlier_channels_do_no_harm():
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 256), torch.randn(20, 256)
    x[:, ::32] *= 600
    layer.weight.data[:, ::32] = 0.01 + layer.weight.data[:, ::32] / 600
    got, want = (y - y.mean(1, keepdim=True) for y in (quantize(copy.deepcopy(layer))(x), layer(x)))
    assert_near(got, want)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Zeroed(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


def test_layers_that_are_more_than_plain_stay_in_float():
    hooked, patched = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda layer, x, y: y + 1)
    patched.forward = torch.neg
    staying = [Doubled(4, 4), hooked, patched, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]
    staying += [nn.Embedding(4, 4, max_norm=1), nn.Linear(4, 4).double()]
    model = quantize(nn.ModuleList([*staying, Zeroed(4, 4)]))
    assert list(model)[:-1] == staying
    assert isinstance(model[-1], Linear)
    model = quantize(Tied(), skip=["head", "body.[0]"])
    assert model.head.weight is model.table.weight
    assert [isinstance(layer, Linear) for layer in model.body] == [False, False, False, True]


def test_owners_may_read_a_weight():
    torch.manual_seed(0)
    original, x = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), torch.randn(2, 5, 64)
    model = quantize(copy.deepcopy(original))
    with torch.no_grad():
        assert_near(model(x), original(x))
    assert_near(x @ model.linear1.weight.T, x @ original.linear1.weight.T)
    for write in (lambda w: w.zero_(), lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="in place"):
            write(model.linear1.weight)


def test_a_failure_leaves_the_model_as_it_was():
    model = Tied()
    model.body[3].weight.data[0, 0] = torch.nan
    layers = list(model.modules())
    with pytest.raises(ValueError, match=r"body\.3.*NaN"):
        quantize(model)
    with pytest.raises(IndexError):
        quantize(model, calibration=[IDS + 100])
    assert list(model.modules()) == layers
    assert all(layer.training and not layer._forward_pre_hooks for layer in layers)


def test_copies_and_saved_states():
    model = quantize(Tied(), bits=4)
    want = model(IDS)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    restored = quantize(Tied(seed=1), bits=4)
    restored(IDS)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(IDS), want)
        assert twin.head._matrix is twin.table._matrix is not model.head._matrix
        twin.body[3].bias.add_(1)
        with torch.no_grad():
            assert not torch.equal(twin(IDS), want)
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(Tied().state_dict())
    with pytest.raises(RuntimeError, match="shape"):
        model.body[0].load_state_dict(model.body[3].state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "compile", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)]
)
def test_there_is_a_forward_pass_but_no_backward_pass(compile):
    model = quantize(Tied())
    want = model(IDS)
    got = compile(model)(IDS)
    assert torch.equal(got, want)
    with pytest.raises(RuntimeError, match="no gradient"):
        got.sum().backward()


@pytest.mark.parametrize("budget", [1, 1 << 30])
def test_calibration_makes_few_bits_more_accurate(budget, monkeypatch):
    monkeypatch.setattr(_calibration, "MOST_GRAM_BYTES", budget)
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64))
    seen, unseen = (torch.randn(1000, 16) @ torch.randn(16, 128)).split(500)
    plain, calibrated = (
        (quantize(copy.deepcopy(original), bits=3, calibration=samples)(unseen) - original(unseen)).norm()
        for samples in (None, iter([seen[:250], (seen[250:],)]))
    )
    assert calibrated < plain / 2


def test_wrong_input_is_refused():
    model = quantize(Tied())
    for ids in (IDS - 1, IDS + 1):
        with pytest.raises(IndexError):
            model(ids)
    with pytest.raises(TypeError, match="float64"):
        model.head(torch.ones(64).double())
    with pytest.raises(ValueError, match="compute"):
        quantize(Tied(), compute="int4")


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "kind"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_real_models(name, kind):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, kind).from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(PARAGRAPHS), return_tensors="pt").input_ids
    with torch.no_grad():
        want = model(ids, labels=ids).logits[0]
        assert kl_divergence(want, quantize(model)(ids, labels=ids).logits[0]) < 0.006
    assert model.generate(ids[:, :20], min_new_tokens=3, max_new_tokens=3).shape[1] >= 3
    assert not any(isinstance(layer, nn.Linear | nn.Embedding | transformers.Conv1D) for layer in model.modules())


def test_a_float_model_refuses_a_quantized_state():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(8, 4))

    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model().load_state_dict(quantize(model()).state_dict(), strict=False)


@pytest.mark.parametrize("saved_padding", [0.0, 1.0])
def test_the_padding_vector_is_that_of_the_loaded_state(saved_padding):
    def model(padding):
        table = torch.nn.Embedding(5, 64, padding_idx=2)
        table.weight.data[2] = padding
        return quantize(torch.nn.Sequential(table))

    saved, restored = model(saved_padding), model(1 - saved_padding)
    restored.load_state_dict(saved.state_dict())
    assert torch.equal(restored(torch.arange(5)), saved(torch.arange(5)))
    assert bool(restored(torch.tensor(2)).any()) == bool(saved_padding)
