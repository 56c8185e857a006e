"""The settings that shape an update, and spread it over the devices."""

from dataclasses import dataclass
from typing import Literal

from shardtrain.config.options import setting, settings_group


@settings_group("Optimisation")
@dataclass(frozen=True)
class OptimizationSettings:
    """The batch, the length of the run and the learning rate."""

    seed: int | None = setting(None, "The random seed; by default one is drawn and recorded.")
    global_batch_size: int | None = setting(
        None,
        "Samples per update, over all ranks. The next two follow unless given.",
        at_least=1,
        at_most=10**6,
        displaces=("train_batch_size", "gradient_accumulation_steps"),
        changes_result=False,
    )
    train_batch_size: int | None = setting(
        4, "Samples per rank in one forward pass.", at_least=1, at_most=10**5, changes_result=False
    )
    gradient_accumulation_steps: int | None = setting(
        1, "Forward passes in one update.", at_least=1, at_most=10**5, changes_result=False
    )
    num_train_epochs: int = setting(
        1,
        "Passes over the data.",
        at_least=1,
        aliases=("num_epochs",),
        at_most=10**12,
        idle_with=("max_train_steps",),
        displaces=("max_train_steps",),
    )
    repeats: int = setting(
        1, "How many passes over the data count as one epoch.", at_least=1, at_most=10**6, per_source=True
    )
    max_train_steps: int | None = setting(
        None, "Total updates. Overrides --num_train_epochs.", at_least=1, at_most=10**12
    )
    optimizer: str = setting("adamw", "The optimizer: adamw, prodigy, adafactor or muon.")
    use_adafactor: bool = setting(False, "The same as --optimizer adafactor.", was_ignored=True, recorded="never")
    learning_rate: float = setting(5e-6, "The peak learning rate.", above=0)
    scale_lr: bool = setting(False, "Multiply learning rates by the global batch size.")
    lr_scheduler: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
    ] = setting("constant", "The schedule, stepped once per update.")
    lr_warmup_steps: int = setting(
        500, "Warm-up updates. The constant schedule has none.", at_least=0, idle_with=("lr_scheduler constant",)
    )
    lr_num_cycles: int = setting(
        1, "The cycles of cosine_with_restarts.", at_least=1, needs=("lr_scheduler cosine_with_restarts",)
    )
    lr_power: float = setting(1.0, "The power of the polynomial schedule.", above=0, needs=("lr_scheduler polynomial",))
    max_grad_norm: float = setting(1.0, "The gradient norm to clip to; 0 turns clipping off.", at_least=0)


@settings_group("EMA")
@dataclass(frozen=True)
class EmaSettings:
    """The moving average of the weights."""

    use_ema: bool = setting(
        False, "Keep a moving average of the weights, for validation and the result.", decides_layout=True
    )
    ema_max_decay: float = setting(
        0.9999, "The decay that the average rises to.", at_least=0, at_most=1, needs=("use_ema",)
    )
    ema_warmup: bool = setting(False, "Raise the decay as 1 - (1 + step / inv_gamma) ^ -power.")
    ema_inv_gamma: float = setting(1.0, "inv_gamma in --ema_warmup.", above=0, needs=("ema_warmup", "use_ema"))
    ema_power: float = setting(0.75, "power in --ema_warmup.", above=0, needs=("ema_warmup", "use_ema"))
    ema_update_after_step: int = setting(0, "Start averaging after this many updates.", at_least=0, needs=("use_ema",))
    offload_ema: bool = setting(False, "Keep the average in host memory.", needs=("use_ema",), changes_result=False)


@settings_group("Sharding, memory and speed", changes_result=False)
@dataclass(frozen=True)
class LayoutSettings:
    """Sharding, precision and kernels."""

    sharding_strategy: Literal["auto", "full", "grad_op", "hybrid", "none"] = setting(
        "auto", "How to shard the trained weights."
    )
    shard_group_size: int | None = setting(
        None, "The ranks that share one copy under hybrid; by default a node's.", at_least=1
    )
    shard_frozen: Literal["auto", "on", "off"] = setting("auto", "Shard the frozen weights too.")
    context_parallel_size: int | None = setting(
        None,
        "Ranks that divide each sample's tokens; by default only as needed. --train_batch_size is then per group.",
        at_least=1,
    )
    quantize_frozen: Literal["no", "int8", "fp8", "nf4"] = setting(
        "no",
        "Quantise the frozen weights. It changes the result.",
        changes_result=True,
        decides_layout=True,
    )
    fp8_training: bool = setting(
        False,
        "Run large matrix products in float8. It changes the result, and needs torchao.",
        aliases=("do_fp8_training",),
        changes_result=True,
        decides_layout=True,
    )
    wrap_policy: Literal["blocks", "size", "classes"] = setting("blocks", "How models are cut into FSDP units.")
    wrap_min_params: int | None = setting(
        None,
        "The fewest parameters in a unit; by default 8 million or less for blocks, and 100 million for size.",
        at_least=1,
    )
    wrap_classes: tuple[str, ...] = setting((), "The class names for the classes policy.")
    mixed_precision: Literal["no", "bf16", "fp16"] = setting(
        "no", "The precision of computation and of frozen weights.", changes_result=True, decides_layout=True
    )
    recompute: Literal["auto", "off", "selective", "all_but_attention", "full"] = setting(
        "auto",
        "Activation checkpointing. auto recomputes the least that fits; the other choices recompute more in turn.",
        displaces=("gradient_checkpointing",),
    )
    recompute_blocks: int | None = setting(
        None,
        "How many of each denoiser's first blocks to recompute; by default all, or under auto as few as fit.",
        at_least=1,
        idle_with=("recompute off",),
    )
    gradient_checkpointing: bool = setting(
        False, "The same as --recompute full.", displaces=("recompute",), recorded="never"
    )
    defer_gradient_sync: Literal["auto", "on", "off"] = setting(
        "auto", "Reduce gradients once per update, which takes more memory."
    )
    cpu_offload: bool = setting(False, "Keep sharded weights, gradients and the optimizer in host memory.")
    compile: bool = setting(False, "Compile the blocks of the denoiser and the ControlNet.")
    cuda_graphs: Literal["auto", "on", "off"] = setting(
        "auto",
        "Replay unsharded passes as CUDA graphs. auto is off, since they have not run on a real GPU; "
        "`shardtrain doctor` tries them on yours.",
        decides_layout=True,
    )
    attention_backend: Literal["auto", "flash", "flash3", "cudnn"] = setting(
        "auto", "The attention kernel on CUDA. auto is flash, torch's FlashAttention-2."
    )
    accelerate_config: str | None = setting(
        None, "An accelerate config file to take FSDP settings from.", path=True, recorded="never"
    )
    allow_tf32: bool = setting(False, "Allow TF32 matrix products on CUDA.")
    deterministic: bool = setting(False, "Use only repeatable kernels, so that CUDA runs are bit-identical.")
