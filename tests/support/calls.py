"""Comparing what training passes to a model with what the stock pipeline does."""

import inspect

import torch


def record_calls(models, names):
    calls = {}

    def record(name, module, arguments, keywords, output):
        bound = inspect.signature(module.forward).bind(*arguments, **keywords)
        bound.apply_defaults()
        calls.setdefault(name, (dict(bound.arguments), output))

    for name in names:
        models[name].register_forward_hook(lambda *call, name=name: record(name, *call), with_kwargs=True)
    return calls


def assert_same_argument(name, ours, stock):
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys()
        ours, stock = list(ours.values()), [stock[key] for key in ours]
    if isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same_argument(name, *pair)
    elif isinstance(stock, torch.Tensor):
        assert ours.shape == stock.shape or stock.ndim == 0, name
        torch.testing.assert_close(ours.float(), stock.float().expand_as(ours), atol=1e-5, rtol=1e-4, msg=name)
    else:
        assert ours == stock, name


def without_spread(output):
    output.latent_dist.std = torch.zeros_like(output.latent_dist.std)
    return output


def recording(owner, name, calls):
    """Note the arguments of the first call of a method."""
    method = getattr(owner, name)
    # Pipelines inspect the scheduler's signatures.
    wrapped = lambda *given, **options: (calls.setdefault(name, (given, options)), method(*given, **options))[1]  # noqa: E731
    wrapped.__signature__ = inspect.signature(method)
    setattr(owner, name, wrapped)


def assert_same_call(ours, stock):
    for argument, value in stock.items():
        if argument != "return_dict" and not argument.endswith("attention_kwargs"):
            assert_same_argument(argument, ours[argument], value)
