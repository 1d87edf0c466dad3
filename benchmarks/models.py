"""Whole models with a loss, for the benchmarks that do not pick layers by hand."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import workloads


class Task(NamedTuple):
    """A model on the GPU in bf16, a batch for it, and the function that gives their loss."""

    model: nn.Module
    batch: tuple[torch.Tensor, ...]
    loss: Callable[..., torch.Tensor]


def bert_model():
    import transformers

    return transformers.BertForSequenceClassification(transformers.BertConfig())


def llama_config(layers):
    import transformers

    return transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )


def lora_model():
    import peft
    import transformers

    config = llama_config(layers=12)
    adapter = peft.LoraConfig(r=8, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)


def _blocks(name):
    work = workloads.TRAINING[name]
    model = nn.Sequential(*work.layers())
    _, precision = work.precision()

    def loss(model, x):
        with precision():
            return model(x).float().square().mean()

    return Task(model, (work.sample().detach(),), loss)


def _language_loss(model, tokens, labels):
    return model(input_ids=tokens, labels=labels).loss


def _bert():
    batch = torch.randint(1000, (8, 64)), torch.randint(2, (8,))
    return Task(bert_model().bfloat16(), batch, _language_loss)


def _lora():
    tokens = torch.randint(1000, (2, 128))
    return Task(lora_model().bfloat16(), (tokens, tokens), _language_loss)


def _image_loss(model, images, labels):
    return functional.cross_entropy(model(images), labels)


def _vit():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.1).bfloat16()
    batch = torch.randn(8, 3, 224, 224).bfloat16(), torch.randint(1000, (8,))
    return Task(model, batch, _image_loss)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, size)
            )
            for size in (8, 1)
        )

    def forward(self, observations):
        return self.actor(observations).log_softmax(-1), self.critic(observations).squeeze(-1)


def _clipped_loss(model, observations, actions, old_log_odds, advantages, returns):
    log_odds, values = model(observations)
    ratio = (log_odds.gather(-1, actions).squeeze(-1) - old_log_odds).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    entropy = -(log_odds.exp() * log_odds).sum(-1).mean()
    return 0.5 * (values - returns).square().mean() - gain - 0.01 * entropy


def _ppo():
    batch = torch.randn(256, 32), torch.randint(8, (256, 1)), -2 * torch.ones(256)
    return Task(ActorCritic(), (*batch, torch.randn(256), torch.randn(256)), _clipped_loss)


def _resnet():
    import timm

    model = timm.create_model("resnet50").bfloat16().to(memory_format=torch.channels_last)
    images = torch.randn(32, 3, 224, 224).bfloat16().to(memory_format=torch.channels_last)
    return Task(model, (images, torch.randint(1000, (32,))), _image_loss)


_BUILDERS = {
    "small": lambda: _blocks("small"),
    "bert": _bert,
    "lora": _lora,
    "vit": _vit,
    "large": lambda: _blocks("large"),
    "fp8": lambda: _blocks("fp8"),
    "ppo": _ppo,
    "resnet": _resnet,
}


def task(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return _BUILDERS[name]()


def training_step(task, fused=True, **settings):
    """Return a function that does one whole step, with clipping and AdamW."""
    trainable = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-5, fused=fused, **settings)

    def step(*batch):
        optimizer.zero_grad()
        loss = task.loss(task.model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        return loss.detach()

    return step
