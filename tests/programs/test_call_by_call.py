"""Compiled functions under the transforms of PyTorch, JAX and MLX."""

import numpy as np
import pytest
import torch

import steelkit as sk


def layer(table, tokens, weight, cache=None):
    x = sk.rms_norm(table[tokens], None, 1e-5)
    y = sk.math.silu(x @ weight.T).reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 4)
    if cache is not None:
        cache[tokens] = y
        y = cache * 2
    return {"loss": sk.sum(y[::-1][:2] * sk.sum(weight, axis=1))}


def in_torch(table, tokens, weight, cache=None):
    x = torch.nn.functional.rms_norm(table[tokens], (3,), eps=1e-5)
    y = torch.nn.functional.silu(x @ weight.T).reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 4)
    if cache is not None:
        for token, row in zip(tokens, y, strict=True):
            cache[token] = row
        y = cache * 2
    return {"loss": (y.flip(0)[:2] * weight.sum(1)).sum()}


def inputs():
    generator = torch.Generator().manual_seed(0)
    table, weight = (torch.randn(n, 3, dtype=torch.float64, generator=generator) for n in (5, 4))
    return table.requires_grad_(), torch.tensor([4, -2, 0, 4]), weight.requires_grad_()


def gradients(function, *others):
    table, tokens, weight = inputs()
    loss = function(table, tokens, weight, *others)["loss"]
    return loss, *torch.autograd.grad(loss, (table, weight))


@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.parametrize("around", ["nothing", "torch.compile"])
def test_gradients(has_cache, around):
    compiled = sk.compile(layer)
    if around == "torch.compile":
        compiled = torch.compile(lambda *x, f=compiled: f(*x), backend="aot_eager", fullgraph=True)
    ours, theirs = ([torch.ones(5, 4, dtype=torch.float64)] * has_cache for _ in range(2))
    torch.testing.assert_close(gradients(compiled, *ours), gradients(in_torch, *theirs))
    torch.testing.assert_close(ours, theirs)


def test_a_captured_weight_gets_its_gradient_whenever_it_needs_one():
    weight, x, traces = torch.ones(3, requires_grad=True), torch.ones(3), []

    @sk.compile
    def function(x):
        traces.append(None)
        return sk.sum(x * (weight * 2))

    for _ in range(2):
        with torch.no_grad():
            function(x)
            before = len(traces)
            assert not function(x).requires_grad
            assert len(traces) == before
        assert torch.autograd.grad(function(x), weight)[0].tolist() == [2, 2, 2]

    plain, bare = sk.compile(lambda x: sk.sum(x * bare)), torch.ones(3)
    assert not plain(x).requires_grad
    bare.requires_grad_()
    assert plain(x).requires_grad


def test_results_are_new_tensors():
    x = torch.ones(2, requires_grad=True)
    found = sk.compile(lambda x: (x, x[:], y := x + 1, y))(x)
    assert len({each.data_ptr() for each in (x, *found)}) == 5


def test_torch_func_autocast_and_export():
    function, x = sk.compile(lambda x: x[0] @ x.T), torch.randn(3, 2, 2)
    wanted = torch.stack([each[0] @ each.T for each in x])
    torch.testing.assert_close(function(x[0]), wanted[0])
    torch.testing.assert_close(torch.vmap(function)(x), wanted)
    with torch.autocast("cpu"):
        assert function(x[0]).dtype is torch.bfloat16

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    torch.testing.assert_close(torch.export.export(Module(), (x[0],)).module()(x[1]), wanted[1])


def test_dropout_draws_a_seed_at_each_call():
    attend = sk.compile(lambda x: sk.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    x = torch.randn(1, 8, 8)
    assert not torch.equal(attend(x), attend(x))
    with pytest.raises(ValueError, match="seed"):
        attend(x.numpy())


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_tensors_meet_stand_ins():
    captured, x = torch.ones(2, 2), torch.ones(2, 2)
    assert sk.compile(lambda x: captured @ (captured - x * 3))(x).tolist() == [[-4, -4]] * 2
    with pytest.raises(TypeError, match="pass an array that is indexed or written as an argument"):
        sk.compile(lambda at: captured[at])(torch.tensor([0]))
    with pytest.raises(ValueError, match="to change a tensor in place, pass it as an argument"):
        sk.compile(lambda x: captured.__iadd__(x))(x)
    with pytest.raises(ValueError, match="a write would be lost"):
        sk.compile(lambda x: (x + 1).T.reshape(-1).__setitem__(0, 1))(x.requires_grad_())


@pytest.mark.parametrize("library", ["jax", "mlx"])
def test_gradients_of_other_libraries(library):
    module = pytest.importorskip("mlx.core" if library == "mlx" else library)
    array = module.array if library == "mlx" else module.numpy.asarray
    table, tokens, weight = (x.detach().numpy() for x in inputs())
    given = array(table.astype(np.float32)), array(tokens), array(weight.astype(np.float32))
    compiled, wanted = sk.compile(layer), gradients(in_torch)
    grad = module.grad(lambda *x: compiled(*x)["loss"], argnums=(0, 2))
    found = compiled(*given)["loss"], *(module.jit(grad) if library == "jax" else grad)(*given)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs.detach(), atol=1e-5)
    with pytest.raises(ValueError, match="arrays cannot be written in place"):
        compiled(*given, array(np.ones((5, 4), np.float32)))


@pytest.mark.parametrize("made", [lambda w: w.T, lambda w: 1 + w], ids=["view", "sum"])
def test_the_tensor_behind_a_captured_one_is_followed(made):
    w, x = torch.ones(2, 2), torch.ones(2)
    function = sk.compile(lambda x: x @ made(w))
    function(x)
    w.data = torch.eye(2)
    assert torch.equal(function(x), x @ made(w))
    w.requires_grad_()
    assert torch.autograd.grad(function(x).sum(), w)[0].tolist() == [[1, 1]] * 2


def test_mlx_modules_get_gradients_after_a_compiled_call():
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    module, x = nn.Linear(2, 1, bias=False), mx.array([[2.0, 3.0]])
    loss = sk.compile(lambda x: sk.sum(x @ module.weight.T))
    loss(x)
    assert nn.value_and_grad(module, loss)(x)[1]["weight"].tolist() == [[2, 3]]
    with pytest.raises(TypeError, match="MLX's own functions and operators cannot take"):
        sk.compile(lambda y: x == y)(x)


def test_autocast_inside_the_function():
    def function(x):
        with torch.autocast("cpu"):
            return x @ x

    assert sk.compile(function)(torch.ones(2, 2)).dtype is torch.bfloat16


def test_writes_and_views_act_as_in_a_program():
    def function(x, w):
        y = x + 1
        backward = y[::-1].reshape(2, 1)
        y *= w
        y *= y
        return backward

    x, w = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 3.0])
    assert sk.compile(function)(x, w).tolist() == [[81], [16]]
    found = sk.compile(function)(x, w.requires_grad_())
    assert found.tolist() == [[81], [16]]
    assert torch.autograd.grad(found.sum(), w)[0].tolist() == [16, 54]


@pytest.mark.parametrize(
    ("view", "message"),
    [(lambda x: x[::-1].reshape(4), "negative step"), (lambda x: x.T.reshape(4), "would be lost")],
)
def test_out_is_never_a_copy(view, message):
    function = sk.compile(lambda x, out, _: sk.map(abs, x, out=view(out)))
    with pytest.raises(ValueError, match=message):
        function(torch.ones(4), torch.ones(2, 2), torch.ones(1, requires_grad=True))


def test_torch_compile_leaves_numpy_arrays_to_the_program():
    inner = sk.compile(lambda x: x * 2)
    outer = torch.compile(lambda x: sk.math.relu(inner(x)) + sk.sum(x), backend="eager")
    assert outer(np.float32([-1, 2])).tolist() == [1, 5]


def test_jax_does_not_clamp_an_index():
    with pytest.raises(IndexError, match="out of bounds"):
        sk.compile(lambda x: x[9])(pytest.importorskip("jax.numpy").ones(2))
