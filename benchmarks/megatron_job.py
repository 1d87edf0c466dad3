"""A small Megatron-Core GPT with the flags that large runs use, trained under TECudaGraphHelper."""

import dataclasses
import itertools

import torch
from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from megatron.core.transformer.transformer_config import TransformerConfig
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

LENGTH, BATCH, WIDTH, VOCABULARY = 128, 2, 256, 256


@dataclasses.dataclass(frozen=True)
class Job:
    """Every job has the distributed optimizer, overlap_grad_reduce and overlap_param_gather."""

    layers: int = 12
    microbatches: int = 4
    fp8: bool = False
    fused_wgrad: bool = False
    #: With more than one rank, sequence parallelism is on too.
    tensor_ranks: int = 1
    #: With more than one rank, each has two interleaved chunks.
    pipeline_ranks: int = 1
    one_mask: bool = False

    @property
    def chunks(self):
        return 2 if self.pipeline_ranks > 1 else None

    def initialize(self):
        parallel_state.initialize_model_parallel(
            self.tensor_ranks, self.pipeline_ranks, self.chunks, create_gloo_process_groups=False
        )
        replicas = parallel_state.get_data_parallel_world_size()
        num_microbatches_calculator.init_num_microbatches_calculator(
            torch.distributed.get_rank(),
            None,
            BATCH * self.microbatches * replicas,
            BATCH,
            replicas,
        )


class Trainer:
    def __init__(self, job):
        FP8GlobalStateManager.reset()
        self.job, self.fp8_state = job, FP8GlobalStateManager.quantization_state
        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0, te_rng_tracker=True, force_reset_rng=True)
        self.config = config = TransformerConfig(
            num_layers=job.layers,
            hidden_size=WIDTH,
            num_attention_heads=4,
            bf16=True,
            params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16,
            fp8="hybrid" if job.fp8 else None,
            tensor_model_parallel_size=job.tensor_ranks,
            sequence_parallel=job.tensor_ranks > 1,
            pipeline_model_parallel_size=job.pipeline_ranks,
            virtual_pipeline_model_parallel_size=job.chunks,
            overlap_p2p_comm=bool(job.chunks),
            batch_p2p_comm=not job.chunks,
            deallocate_pipeline_outputs=True,
            cuda_graph_impl="transformer_engine",
            use_te_rng_tracker=True,
        )
        self.models = [self._chunk(stage) for stage in (range(2) if job.chunks else [None])]
        no_sync = [model.no_sync for model in self.models]
        config.no_sync_func = no_sync if job.chunks else no_sync[0]
        config.finalize_model_grads_func = finalize_model_grads
        options = OptimizerConfig(
            lr=1e-3,
            min_lr=0.0,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
            overlap_param_gather=True,
            fp8_recipe="delayed" if job.fp8 else None,
        )
        self.optimizer = get_megatron_optimizer(options, self.models, use_gloo_process_groups=False)
        source = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        size = job.microbatches, BATCH, LENGTH
        self.tokens = torch.randint(VOCABULARY, size, generator=source).cuda().unbind()
        self.positions = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
        causal = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
        self.mask = causal if job.one_mask else None

    def _chunk(self, stage):
        model = GPTModel(
            self.config,
            get_gpt_layer_with_transformer_engine_spec(),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(stage is None, stage),
            post_process=parallel_state.is_pipeline_last_stage(stage is None, stage),
            position_embedding_type="rope",
            vp_stage=stage,
        )
        # The config's own switch would cover the output layer too, and that needs Apex.
        for module in model.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = self.job.fused_wgrad
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
        )
        model = model.cuda().bfloat16()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # As Megatron-LM does, for TE's function.
            wrapped = DistributedDataParallel(self.config, options, model)
        torch.cuda.synchronize()
        return wrapped

    def _forward(self, batches, model):
        def mean(losses):
            loss = losses.mean()
            return loss, {"loss": loss.detach().clone()}

        tokens = next(batches)
        return model(tokens, self.positions, self.mask, labels=tokens.roll(-1, 1)), mean

    def step(self):
        """Return the microbatches' losses, on the last stage."""
        FP8GlobalStateManager.quantization_state = self.fp8_state
        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[itertools.cycle(self.tokens) for _ in self.models],
            model=self.models,
            num_microbatches=self.job.microbatches,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        self.optimizer.step()
        return [result["loss"] for result in results]

    def capture(self, swap):
        for model in self.models:
            model.disable_forward_pre_hook(param_sync=False)
        with swap:
            details = self.models, self.config, LENGTH, BATCH
            self.helper = TECudaGraphHelper(*details, optimizers=[self.optimizer])
            self.helper.create_cudagraphs()
        for model in self.models:
            model.enable_forward_pre_hook()
        self.helper.cuda_graph_set_manual_hooks()

    def train(self, swap, eager_steps=2, graphed_steps=3):
        losses = [loss for _ in range(eager_steps) for loss in self.step()]
        self.capture(swap)
        losses += [loss for _ in range(graphed_steps) for loss in self.step()]
        return [loss.item() for loss in losses]

    @property
    def graphs(self):
        layers = (layer for model in self.models for layer in model.module.decoder.layers)
        return [graph for layer in layers for graph in layer.te_cuda_graphs]
