"""The private or undocumented names that paramd needs of other libraries, and all that it patches.

A name with a leading dot is an attribute of instances, which the owner's methods must mention.
"""

from typing import NamedTuple


class Used(NamedTuple):
    owner: str
    names: str
    since: str = ""  # Earlier versions of the library work without these names.


class Patched(Used):
    """paramd replaces these names for the whole process, either for good or during a call."""


# By package: the library's name, and the versions that scripts/constraints pins.
TESTED = {
    "accelerate": ("Accelerate", ["1.16.0", "1.11.0"]),
    "argparse": ("Python", ["3.11"]),
    "click": ("click", ["8.5.1"]),
    "deepspeed": ("DeepSpeed", ["0.20.4"]),
    "lightning": ("Lightning", ["2.6.6"]),
    "lightning_fabric": ("pytorch-lightning", ["2.6.6"]),
    "llamafactory": ("LLaMA-Factory", ["0.9.5"]),
    "peft": ("PEFT", ["0.22.0", "0.18.1"]),
    "pytorch_lightning": ("pytorch-lightning", ["2.6.6"]),
    "safetensors": ("safetensors", ["0.8.0"]),
    "torch": ("torch", ["2.16.0"]),
    "transformers": ("Transformers", ["5.27.1", "5.6.0"]),
    "trl": ("TRL", ["1.21.0", "0.24.0"]),
}

_AOT = "torch._functorch._aot_autograd"
_VARIABLES = "torch._dynamo.variables"
_BUILDER = f"{_VARIABLES}.builder"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_TRAINER = "transformers.trainer:Trainer"
_GENERATION = "trl.generation.vllm_generation:VLLMGeneration"
_AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent:LocalElasticAgent"
_SAFE_ACCESS = """safe_get_full_fp32_param safe_set_full_fp32_param safe_get_local_fp32_param
    safe_set_local_fp32_param safe_get_full_optimizer_state safe_set_full_optimizer_state
    safe_get_local_optimizer_state safe_set_local_optimizer_state safe_get_full_grad
    safe_set_full_grad safe_get_local_grad safe_set_local_grad safe_update_full_grad_vectorized"""

# By the part of paramd that needs them, and that checks them when it is first used.
TABLE: dict[str, list[Used]] = {
    "paramd": [
        Used("torch", "_amp_update_scale_ _assert_async"),
        Used("torch._C", "_DisableFuncTorch _DisableTorchDispatch _disabled_torch_function_impl"),
        Used("torch._C", "_are_functorch_transforms_active _dispatch_has_kernel_for_dispatch_key"),
        Used("torch._C", "_is_alias_of _is_fwd_grad_enabled _set_conj _set_neg _swap_tensor_impl"),
        Used("torch._C", "_set_storage_data_ptr_access_error_msg _storage_Use_Count"),
        Used(
            "torch._C", "DispatchKey TensorBase _FunctionBase _construct_storage_from_data_pointer"
        ),
        Used("torch._C", "_ForceDispatchKeyGuard _dispatch_tls_local_include_set"),
        Used("torch._C", "_current_graph_task_id _dispatch_tls_local_exclude_set"),
        Used("torch._C._profiler", "_RecordFunctionFast"),
        Used("torch._compile", "_disable_dynamo"),
        Used("torch._ops:OpOverload", "._op_dk ._schema"),
        Used("torch.utils._python_dispatch", "_disable_current_modes"),
        Used("torch.utils._pytree", "tree_leaves tree_map_only"),
        Used("torch:ops.aten", "_amp_foreach_non_finite_check_and_unscale_"),
        Used("torch:ops.aten", "_foreach_zero_ _foreach_mul_ _foreach_div_ _foreach_norm _to_copy"),
        Used("torch:ops.aten", "_foreach_clamp_min_ _foreach_clamp_max_"),
        Used("torch.optim:Optimizer", "._optimizer_step_pre_hooks ._optimizer_step_post_hooks"),
        Used("torch:ops._c10d_functional", "batch_p2p_ops", since="2.16"),
        Used("torch:Tensor", "_backward_hooks _grad _is_zerotensor _make_subclass _version"),
        Used("torch:Tensor", "_make_wrapper_subclass _post_accumulate_grad_hooks"),
        Used("torch:UntypedStorage", "_cdata"),
        Used("torch:UntypedStorage", "_swap_data_ptr_", since="2.12"),
        Used("torch.nn:Parameter", "._is_param"),
        Used("torch.nn:Module", "_apply _call_impl _replicate_for_data_parallel"),
        Used("torch.nn:Module", "_save_to_state_dict ._non_persistent_buffers_set"),
        Used("torch.nn:Module", "._buffers ._modules ._parameters ._backward_hooks"),
        Used("torch.nn:Module", "._backward_pre_hooks ._forward_hooks ._forward_pre_hooks"),
        Used("torch.nn:Module", "._forward_pre_hooks_with_kwargs"),
        Used("torch.nn.modules.batchnorm", "_NormBase"),
        Used("torch.nn.modules.module", "_has_any_global_hook"),
        Used("torch.optim.lr_scheduler:LRScheduler", "._opt_called ._wrapped_by_lr_sched"),
        Used("torch.optim.lr_scheduler:LRScheduler", "._last_lr"),
        Used("torch.optim.lr_scheduler:ChainedScheduler", "._schedulers"),
        Used("torch.amp:GradScaler", "._growth_tracker ._per_optimizer_states"),
        Used("torch.amp:GradScaler", "._step_supports_amp_scaling"),
        Patched("torch.amp:GradScaler", "scale"),
        Patched("torch.autograd.function:Function", "apply"),
        Patched("torch.autograd.function:BackwardCFunction", "apply saved_tensors ._forward_cls"),
        Patched("torch.autograd.function:BackwardCFunction", "apply_boxed", since="2.16"),
        Patched("torch.distributed:ProcessGroup", "allgather allgather_coalesced gather"),
        Patched("torch.nn.utils.clip_grad", "_get_total_norm"),
        Patched("torch.nn.parallel:DistributedDataParallel", "__init__"),
    ],
    "torch.compile": [
        Patched(_BUILDER, "infer_subclass_type wrap_to_fake_tensor_and_record"),
        Patched(f"{_BUILDER}:VariableBuilder", "_wrap"),
        Patched("torch._dynamo.output_graph:OutputGraph", "call_user_compiler .compiler_fn"),
        Used(f"{_BUILDER}:VariableBuilder", "wrap_tensor"),
        Used("torch._C", "_log_api_usage_once _set_grad_enabled"),
        Used("torch._C._autograd", "_saved_tensors_hooks_is_enabled"),
        Used("torch._C._autograd", "_top_saved_tensors_default_hooks"),
        Used("torch._dispatch.python", "enable_python_dispatcher"),
        Used("torch._dynamo", "trace_rules"),
        Used("torch._dynamo.eval_frame", "skip_code"),
        Used("torch._dynamo.eval_frame:OptimizedModule", "._orig_mod"),
        Used("torch._dynamo.exc", "SkipFrame"),
        Used("torch._dynamo.utils", "_disable_saved_tensors_hooks_during_tracing"),
        Used(f"{_VARIABLES}.tensor:TensorVariable", ".class_type"),
        Used("torch._functorch.config", "joint_custom_pass"),
        Used(f"{_AOT}.collect_metadata_analysis", "run_functionalized_fw_and_collect_metadata"),
        Used(f"{_AOT}.descriptors", "PlainAOTInput"),
        Used("torch._guards:TracingContext", ".fake_mode .tensor_to_context"),
        Used("torch._subclasses", "FakeTensor"),
        Used(
            f"{_VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable",
            "._checkpoint_context_fn",
        ),
    ],
    "CUDA kernels": [Used("torch._C", "_cuda_getCurrentRawStream")],
    "Transformers models": [
        Used(_MODEL, "_get_dtype_plan _tied_weights_keys get_expanded_tied_weights_keys"),
        Used(_MODEL, "_keys_to_ignore_on_load_missing _keys_to_ignore_on_save"),
        Used("transformers.conversion_mapping", "get_model_conversion_mapping"),
        Used("transformers.core_model_loading", "WeightConverter WeightRenaming"),
        Used("transformers.core_model_loading", "dot_natural_key rename_source_key"),
    ],
    "PEFT models": [
        Used("peft.tuners.tuners_utils:BaseTuner", "_cast_adapter_dtype"),
        Used("peft.tuners.tuners_utils", "BaseTunerLayer"),
        Used("peft.utils.other", "AuxiliaryTrainingWrapper"),
    ],
    "fuse": [
        Used("torch._dynamo.symbolic_convert:InstructionTranslator", "current_tx .one_graph"),
        Used(f"{_VARIABLES}.functions:UserFunctionVariable", "._dynamo_marked_constant"),
        Used(_MODEL, "._loss_function"),
        Used("transformers.configuration_utils:PreTrainedConfig", "_experts_implementation"),
        Used("transformers.models.mixtral.modeling_mixtral:MixtralExperts", "_apply_gate"),
        Used("peft.tuners.lora.layer:Linear", "_cast_input_dtype"),
    ],
    "from_pretrained": [
        Used(_MODEL, "._is_hf_initialized"),
        Used("transformers.modeling_utils:LoadStateDictConfig", "device_map device_mesh"),
        Used("transformers.modeling_utils:LoadStateDictConfig", "hf_quantizer weight_mapping"),
        Patched("transformers.modeling_utils", "convert_and_load_state_dict_in_model"),
        Patched(_MODEL, "_apply"),
    ],
    "Accelerate": [
        Used("accelerate:Accelerator", "._models ._optimizers ._schedulers"),
        Used("accelerate:Accelerator", "._is_accelerate_prepared"),
        Used("accelerate.state:AcceleratorState", "_shared_state ._mixed_precision"),
        Used("accelerate.state:PartialState", "_shared_state"),
        Used("accelerate.utils:DeepSpeedPlugin", "_set_selected set_deepspeed_weakref"),
        Patched("accelerate.state:AcceleratorState", "deepspeed_plugin get_deepspeed_plugin"),
        Patched("accelerate.state:AcceleratorState", "select_deepspeed_plugin"),
    ],
    "Trainer": [
        Used(_TRAINER, "_run_epoch _init_training_state _prepare_for_training _finalize_training"),
        Used(_TRAINER, "_build_accelerator_args _move_model_to_device _prepare_input _wrap_model"),
        Used(_TRAINER, "_clip_grad_norm _get_grad_norm _get_output_dir _load_best_model"),
        Used(_TRAINER, "_load_from_checkpoint _load_rng_state _prepare_inputs"),
        Used(_TRAINER, "_load_scaler _save_checkpoint _save_optimizer_and_scheduler"),
        Used(_TRAINER, "._created_lr_scheduler ._globalstep_last_logged ._total_loss_scalar"),
        Used(_TRAINER, "._tr_loss .current_flos"),
        Used(_TRAINER, "._initial_global_step", since="5.27"),
        Patched(_TRAINER, "_load_optimizer_and_scheduler"),
        Patched("transformers.trainer", "rotate_checkpoints skip_first_batches"),
    ],
    "TRL": [
        Used("trl.trainer.grpo_trainer:GRPOTrainer", "._buffered_inputs ._metrics ._step"),
        Used("trl.trainer.callbacks:SyncRefModelCallback", "sync_target_model"),
    ],
    "vLLM": [Used("transformers.core_model_loading", "revert_weight_conversion")],
    "Lightning": [
        Used("lightning.fabric.utilities.device_dtype_mixin", "_update_properties"),
        Used("lightning.pytorch.core.optimizer", "_MockOptimizer"),
        Used("lightning.pytorch.core.optimizer", "_init_optimizers_and_lr_schedulers"),
        Used("lightning.pytorch.plugins:Precision", "_after_closure"),
        Used("lightning.pytorch.strategies:DDPStrategy", "._layer_sync ._lightning_optimizers"),
        Used("lightning.pytorch.strategies:DDPStrategy", "._precision_plugin"),
    ],
    "launcher": [
        Used("argparse:ArgumentParser", "._actions ._option_string_actions"),
        Used(_AGENT, "_assign_worker_ranks _invoke_run _monitor_workers _rendezvous"),
        Used(_AGENT, "_restart_workers _start_workers _stop_workers"),
        Used(_AGENT, "._exit_barrier_timeout ._pcontext ._remaining_restarts"),
        Patched("torch.distributed.launcher.api", "LocalElasticAgent"),
    ],
    "--local_rank": [
        Patched("argparse:ArgumentParser", "parse_known_args parse_known_intermixed_args"),
        Patched("click.core:Command", "parse_args"),
    ],
    # Each of these rows is checked when a worker of paramd-run applies the patch.
    "workers": [
        Patched("accelerate", "Accelerator"),
        Patched("accelerate.accelerator", "Accelerator"),
        Patched("accelerate.state:PartialState", "__init__"),
        Patched("accelerate.utils.deepspeed", "get_active_deepspeed_plugin"),
        # _engine/offer.py has DeepSpeed's other names, which need not exist to be replaced.
        Patched("deepspeed", "init_distributed initialize"),
        Patched("deepspeed.runtime.zero", "GatheredParameters Init"),
        Patched("deepspeed.runtime.zero.partition_parameters", "GatheredParameters Init"),
        Patched("deepspeed.utils", _SAFE_ACCESS, since="0.20"),
        Patched("deepspeed.utils.tensor_fragment", _SAFE_ACCESS, since="0.20"),
        Patched("lightning.fabric.plugins.io.torch_io:TorchCheckpointIO", "save_checkpoint"),
        Patched("lightning.fabric.strategies:DeepSpeedStrategy", "__init__"),
        Patched("lightning.pytorch:Trainer", "fit"),
        Patched("lightning.pytorch.strategies", "DeepSpeedStrategy"),
        Patched("lightning.pytorch.strategies.deepspeed", "DeepSpeedStrategy"),
        Patched("lightning_fabric.strategies:DeepSpeedStrategy", "__init__"),
        Patched("llamafactory.hparams.parser", "_parse_train_args get_train_args"),
        Patched("llamafactory.launcher", "launch"),
        Patched("llamafactory.model.adapter", "_setup_lora_tuning is_deepspeed_zero3_enabled"),
        Patched("llamafactory.model.loader", "apply_liger_kernel load_model"),
        Patched("pytorch_lightning:Trainer", "fit"),
        Patched("pytorch_lightning.strategies:DeepSpeedStrategy", "__init__"),
        Patched("safetensors.torch", "save_file"),
        Patched("torch", "save"),
        Patched("torch.serialization", "save"),
        Patched("transformers.integrations.deepspeed", "set_hf_deepspeed_config"),
        Patched("transformers.trainer", "Trainer"),
        Patched("transformers.training_args:TrainingArguments", "__post_init__"),
        Patched("trl.generation.vllm_client:VLLMClient", "_check_weight_transfer", since="1.21"),
        Patched(_GENERATION, "_init_weight_transfer_engine", since="1.21"),
        Patched("trl.models.utils", "add_hooks prepare_deepspeed remove_hooks"),
        Patched("trl.trainer.ppo_trainer:PPOTrainer", "create_optimizer_and_scheduler"),
    ],
}
