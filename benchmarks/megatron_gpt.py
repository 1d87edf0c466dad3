"""Train a small Megatron-Core GPT under its TECudaGraphHelper, with TE's function and with ours."""

import argparse
import contextlib
import json
import statistics
import tempfile

import torch
from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.extensions.te_cuda_graphs import set_te_cuda_graph_current_microbatch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from megatron.core.transformer.transformer_config import TransformerConfig
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

import te_graph_runtime
import timing

LENGTH, BATCH, MICROBATCHES, VOCABULARY = 128, 2, 2, 256
EAGER_STEPS, GRAPHED_STEPS = 3, 10


class Trainer:
    def __init__(self, fp8):
        FP8GlobalStateManager.reset()
        self.fp8_state = FP8GlobalStateManager.quantization_state
        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0, te_rng_tracker=True, force_reset_rng=True)
        self.config = TransformerConfig(
            num_layers=12,
            hidden_size=256,
            num_attention_heads=4,
            bf16=True,
            params_dtype=torch.bfloat16,
            fp8="hybrid" if fp8 else None,
            cuda_graph_impl="transformer_engine",
            use_te_rng_tracker=True,
        )
        spec = get_gpt_layer_with_transformer_engine_spec()
        model = GPTModel(self.config, spec, VOCABULARY, LENGTH, position_embedding_type="rope")
        with torch.cuda.stream(torch.cuda.Stream()):  # As Megatron-LM does, for TE's function.
            options = DistributedDataParallelConfig()
            self.model = DistributedDataParallel(self.config, options, model.cuda().bfloat16())
        torch.cuda.synchronize()
        self.parameters = list(self.model.parameters())
        self.positions = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
        self.tokens = torch.randint(VOCABULARY, (MICROBATCHES, BATCH, LENGTH), device="cuda")

    def step(self):
        FP8GlobalStateManager.quantization_state = self.fp8_state
        self.model.zero_grad_buffer()
        for microbatch, tokens in enumerate(self.tokens):
            set_te_cuda_graph_current_microbatch(self.model, microbatch)
            loss = self.model(tokens, self.positions, None, labels=tokens.roll(-1, 1)).mean()
            loss.backward()
        with torch.no_grad():
            grads = [parameter.main_grad for parameter in self.parameters]
            torch._foreach_add_(self.parameters, grads, alpha=-0.1)
        return loss.detach()

    def train(self, swap):
        losses = [self.step() for _ in range(EAGER_STEPS)]
        with swap:
            self.helper = TECudaGraphHelper([self.model], self.config, LENGTH, BATCH)
            self.helper.create_cudagraphs()
        return torch.stack(losses + [self.step() for _ in range(GRAPHED_STEPS)]).tolist()


def compare(fp8, timed):
    swaps = {
        "te": contextlib.nullcontext,
        "ours": lambda: te_graph_runtime.replace_in_te(on_fallback="error"),
        "direct": lambda: te_graph_runtime.replace_in_te(
            on_fallback="error", direct_param_grads=True
        ),
    }
    trainers, result = {}, {"losses": {}}
    for name, swap in swaps.items():
        trainers[name] = Trainer(fp8)
        result["losses"][name] = trainers[name].train(swap())
    layers = trainers["ours"].model.module.decoder.layers
    result["replays"] = [graph.stats.replays for layer in layers for graph in layer.te_cuda_graphs]
    if timed:
        times = timing.rounds({name: trainer.step for name, trainer in trainers.items()})
        for name, seconds in times.items():
            step_ms, speed_up = statistics.median(seconds) * 1e3, timing.ratio(times["te"], seconds)
            print(f"{'fp8' if fp8 else 'bf16':5}{name:7}{step_ms:6.1f} ms{speed_up:6.2f}x")
    for trainer in trainers.values():
        trainer.helper.delete_cuda_graphs()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-timing", action="store_true", help="only compare the losses")
    timed = not parser.parse_args().no_timing
    with tempfile.TemporaryDirectory() as scratch:
        torch.distributed.init_process_group(
            "nccl", f"file://{scratch}/store", rank=0, world_size=1
        )
        parallel_state.initialize_model_parallel()
        num_microbatches_calculator.init_num_microbatches_calculator(
            0, None, BATCH * MICROBATCHES, BATCH, 1
        )
        print(json.dumps({"bf16": compare(False, timed), "fp8": compare(True, timed)}))
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
