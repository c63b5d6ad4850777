"""Every private name of torch's that the source uses, and the versions that have it."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import stepwatch
from stepwatch.instrument import versions

ALL = set(range(versions.OLDEST["torch"][1], versions.NEWEST_TORCH[1] + 1))  # the x of 2.x


def since(minor):
    return {each for each in ALL if each >= minor}


def until(minor):
    return {each for each in ALL if each <= minor}


# "module:attribute". An object's own attributes, and inner functions, are looked for in the source.
TORCHS = {
    # Loaders
    "torch.utils.data.dataloader:DataLoader._dataset_kind": ALL,
    "torch.utils.data.dataloader:DataLoader._iterator": ALL,
    "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index": ALL,
    "torch.utils.data.dataloader:_BaseDataLoaderIter._persistent_workers": ALL,
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown": ALL,
    "torch.utils.data.dataloader:_dataset_fetcher": ALL,
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_get_data": ALL,
    "torch.utils.data.sampler:RandomSampler._num_samples": ALL,
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers": ALL,
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._workers": ALL,
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher": ALL,
    "torch.utils.data._utils.fetch:_MapDatasetFetcher": ALL,
    "torch.utils.data._utils.worker:_worker_info": ALL,
    "torch.utils.data._utils.worker:_worker_loop": ALL,
    # Modules, autograd, optimizers and checkpoints
    "torch:nn.Module._call_impl": ALL,
    "torch:nn.Module._wrapped_call_impl": ALL,
    "torch:Tensor._backward_hooks": ALL,
    "torch:Tensor._version": ALL,
    "torch:nn.Module._modules": ALL,
    "torch:nn.Module._parameters": ALL,
    "torch:_C._current_graph_task_id": ALL,
    "torch:_C._is_torch_function_mode_enabled": ALL,
    "torch:_C._is_tracing": ALL,
    "torch:_tensor_str": ALL,
    "torch:amp.GradScaler._maybe_opt_step": ALL,
    "torch:autograd.Variable._execution_engine": ALL,
    "torch:autograd._engine_run_backward": ALL,
    "torch:autograd.Variable._execution_engine.run_backward": ALL,
    "torch._dynamo.convert_frame:FRAME_COUNTER": ALL,
    "torch.optim.optimizer:_use_grad": ALL,
    "torch.serialization:_legacy_save": ALL,
    "torch.serialization:_open_zipfile_writer": ALL,
    "torch.serialization:_open_zipfile_writer_file": ALL,
    "torch.serialization:_save": ALL,
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict": ALL,
    # The census
    "torch:_C._autograd._get_sequence_nr": ALL,
    "torch:_C._functions.AccumulateGrad._input_metadata": since(5),
    "torch:_C._functions.AccumulateGrad._sequence_nr": ALL,
    "torch:_C._get_cublas_allow_tf32": ALL,
    "torch:_C._get_cudnn_allow_tf32": ALL,
    "torch:_C._get_cudnn_benchmark": ALL,
    "torch:_C._get_cudnn_deterministic": ALL,
    "torch:_C._get_fp32_precision_getter": since(9),
    "torch:_C._has_storage": ALL,
    "torch:_C._len_torch_dispatch_stack": ALL,
    "torch:_is_functional_tensor": ALL,
    "torch:_ops": ALL,
    "torch.nested._internal.nested_tensor:_tensor_id_counter": ALL,
    "torch:autograd._disable_profiler_legacy": ALL,
    "torch:autograd._enable_profiler_legacy": ALL,
    "torch._dynamo.eval_frame:_fn": ALL,
    "torch.utils.checkpoint:_CheckpointFrame": ALL,
    # Devices
    "torch:_C._get_privateuse1_backend_name": ALL,
    "torch:_C._has_xpu": ALL,
    # Dynamo
    "torch:_C._dynamo.eval_frame._FrameAction": since(7),
    "torch:_C._dynamo.eval_frame._FrameExecStrategy": since(7),
    "torch:_C._dynamo.eval_frame.set_code_exec_strategy": since(7),
    "torch._dynamo:callback_handler.run_end_callbacks": ALL,
    "torch._dynamo:callback_handler.run_start_callbacks": ALL,
    "torch._dynamo:graph_break": ALL,
    "torch._dynamo.compiled_autograd:compiled_autograd_enabled": ALL,
    "torch._dynamo.convert_frame:_compile": ALL,
    "torch._dynamo.convert_frame:has_tensor_in_frame": ALL,
    "torch._dynamo.eval_frame:OptimizedModule._orig_mod": ALL,
    "torch._dynamo.eval_frame:_maybe_set_eval_frame": since(5),
    "torch._dynamo.eval_frame:set_eval_frame": ALL - {5, 6},
    "torch._dynamo.eval_frame:skip_code": ALL,
    "torch._dynamo.decorators:_torchdynamo_disable": ALL,
    "torch._dynamo.guards:GuardBuilder.ID_MATCH": ALL,
    "torch._dynamo.guards:GuardBuilder.TYPE_MATCH": ALL,
    "torch._dynamo.utils:guard_failures": ALL,
    "torch._dynamo.variables:LambdaVariable": ALL,
    "torch._dynamo.variables.builder:VariableBuilder._id_dispatch": ALL,
    "torch._dynamo.variables.builder:VariableBuilder._type_dispatch": ALL,
    "torch._dynamo.variables.builder:VariableBuilder.install_guards": ALL,
    "torch._dynamo.variables.ctx_manager:NullContextVariable": ALL,
    # Memory
    "torch.utils.data.dataloader:_BaseDataLoaderIter._dataset": ALL,
    "torch:Tensor._base": ALL,
    "torch:Tensor._is_view": ALL,
    "torch:UntypedStorage._cdata": ALL,
    "torch:_C._storage_Use_Count": ALL,
    "torch:nn.Module._buffers": ALL,
    # The profiler
    "torch:_C._autograd._record_function_with_args_enter": ALL,
    "torch:_C._autograd._record_function_with_args_exit": ALL,
    "torch:_C._profiler._ExperimentalConfig": ALL,
    "torch:autograd._disable_profiler": ALL,
    "torch:autograd._enable_profiler": ALL,
    "torch:autograd._enable_record_function": ALL,
    "torch:autograd._is_kineto_stopped": since(13),
    "torch:autograd._prepare_profiler": ALL,
    "torch:autograd._profiler_enabled": ALL,
    "torch.autograd.profiler:_disable_profiler": ALL,
    "torch.autograd.profiler:_enable_profiler": ALL,
    "torch.autograd.profiler:_is_profiler_enabled": ALL,
    "torch.autograd.profiler:_prepare_profiler": ALL,
    "torch.autograd.profiler:_run_on_profiler_start": ALL,
    "torch.autograd.profiler:profile._ensure_function_events": since(5),
    "torch.autograd.profiler:profile._parse_kineto_results": ALL,
    "torch.autograd.profiler_util:EventList._tree_built": ALL,
    # Ranks
    "torch.distributed:ProcessGroup._get_sequence_number_for_group": ALL,
    "torch.distributed:_broadcast_coalesced": ALL,
    "torch.distributed:_verify_params_across_processes": ALL,
    "torch.distributed._composable.fsdp._fsdp_param_group:FSDPParamGroup": until(5),
    "torch.distributed.distributed_c10d:_get_default_store": ALL,
    "torch.distributed.distributed_c10d:_update_default_pg": ALL,
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup": since(6),
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_all_gather_copy_out": since(6),
    "torch.distributed.pipelining.stage:_PipelineStageBase": ALL,
    "torch.distributed.utils:_to_kwargs": ALL,
    "torch.nn.parallel:DistributedDataParallel._sync_buffers": ALL,
    # Operators that are looked for in traces
    "torch:ops.aten._addmm_activation": ALL,
    "torch:ops.aten._convolution": ALL,
    "torch:ops.aten._foreach_norm": ALL,
    "torch:ops.aten._int_mm": ALL,
    "torch:ops.aten._is_any_true": ALL,
    "torch:ops.aten._pack_padded_sequence": ALL,
    "torch:ops.aten._scaled_dot_product_attention_math": ALL,
    "torch:ops.aten._local_scalar_dense": ALL,
    "torch:ops.aten._scaled_mm": ALL,
    "torch:ops.aten._to_copy": ALL,
}
OTHERS = {
    "Python's": "_DummyThread _active _asdict _children _current_frames _exit _fields _getframe "
    "_bootstrap _inheriting _nb_ops "
    "_Decompress _frozen_importlib_external _identity _lsprof _main_thread _native_id _operator "
    "_popen _replace _run_module_as_main _signal _tracemalloc",
    "ours": "_errors _read_view _report _signals _trace_report _trainer_recorder",
    "Lightning's": "_batches_that_stepped _early_exit _interrupt _run _run_stage "
    "_wrapping_function",
    "transformers'": "_clip_grad_norm _evaluate _finalize_training _inner_training_loop "
    "_maybe_log_save_evaluate _run_epoch _save_checkpoint _get_stopping_criteria _encode_plus",
    "TRL's": "_calculate_rewards _generate_and_score_completions _generate_single_turn "
    "_get_per_token_logps_and_entropies",
    "PyTorch Geometric's": "_global_store _num_graphs _store",
    "other libraries'": "_ArrayFunctionDispatcher _get_latest_active_run _pytest _im _mode _size",
    "parts of names": "_Z _all _at_ _backward _checkpoint _driver _kernel _reduce _runtime "
    "_foreach_ _fused_ _scaled_dot_product_ _s _per_s _ms _time _total "
    "_raw_saved_",
    "looked for on any tensor": "_local_tensor",
}


def has(path):
    module, _, attributes = path.partition(":")
    *parents, name = attributes.split(".")
    try:
        owner = importlib.import_module(module)
    except ModuleNotFoundError:
        return False
    for each in parents:
        owner = getattr(owner, each)
    if hasattr(owner, name):
        return True
    try:
        return bool(re.search(rf"(\.|def ){name}\b", inspect.getsource(owner)))
    except (OSError, TypeError):  # it is native
        return False


@pytest.mark.filterwarnings("ignore")
def test_the_installed_torch_has_just_those_that_are_listed_for_it():
    assert versions.knows_torch(), "raise NEWEST_TORCH to check this one"
    _, minor = versions.version_of("torch")
    wrong = [path for path, minors in TORCHS.items() if has(path) != (minor in minors)]
    assert not wrong, torch.__version__


def names_in(tree):
    """Those that it defines, its attributes, and those that it imports or has as text."""
    defined, attributes, texts = set(), set(), set()
    pieces = {
        id(x) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for x in node.values
    }
    for node in ast.walk(tree):
        for each in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
            targets = getattr(each, "targets", [getattr(each, "target", each)])
            defined |= {getattr(x, "name", None) or getattr(x, "id", None) for x in targets}
        if isinstance(node, ast.Attribute):
            (defined if getattr(node.value, "id", "") == "self" else attributes).add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names]
            texts.update(*(x.split(".") for x in paths if x.startswith("torch")))
        elif isinstance(node, ast.Constant) and id(node) not in pieces:
            is_path = isinstance(node.value, str) and re.fullmatch(r"[\w.:]+", node.value)
            texts.update(re.split(r"[.:]", node.value) if is_path else ())
    return defined, attributes, texts


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_the_source_uses_just_those_that_are_listed():
    files = Path(stepwatch.__file__).parent.rglob("*.py")
    found = [names_in(ast.parse(path.read_text())) for path in files]
    ours = set().union(*(defined for defined, _, _ in found))
    used = private(set().union(*(attributes | texts for _, attributes, texts in found)))
    listed = private(name for path in TORCHS for name in re.split(r"[.:]", path))
    others = {name for names in OTHERS.values() for name in names.split()}
    unlisted, unused = sorted(used - ours - listed - others), sorted(listed - used)
    assert not unlisted, f"add these to TORCHS or OTHERS: {' '.join(unlisted)}"
    assert not unused, f"the source no longer uses these: {' '.join(unused)}"
