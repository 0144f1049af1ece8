"""Writers of quantised checkpoints. All but compressed_tensors() need only torch and transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Quantiser:
    settings: dict
    # Given a float32 matrix, returns its tensors, by their names within a module, and what they stand for.
    quantise: Callable
    file: str = "config.json"


def in_groups(matrix, size):
    return matrix.unflatten(-1, (-1, size if size > 0 else matrix.shape[-1]))


def words_of(codes, order=range(8)):
    """Packs the last dimension. From low to high, a word has the codes in `order`."""
    return (in_groups(codes.long(), 8)[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def fp8(block):
    """By transformers."""
    config = FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=config)

    def quantise(matrix):
        codes, scales = Fp8Quantize(owner)._quantize_one("module.weight", matrix).values()
        exact = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales, "activation_scale": torch.ones(1)}, exact

    return Quantiser({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}, quantise)


def fp8_in_partial_blocks(rows, cols):
    def quantise(matrix):
        padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))
        tensors, exact = whole.quantise(padded)
        own = slice(matrix.shape[0]), slice(matrix.shape[1])
        return tensors | {"weight": tensors["weight"][own]}, exact[own]

    whole = fp8([rows, cols])
    return Quantiser(whole.settings, quantise)


def fp8_by_row():
    def quantise(matrix):
        scales = matrix.abs().amax(-1, keepdim=True) / 448 + 1e-12
        codes = (matrix / scales).to(FP8)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    return Quantiser({"quant_method": "fp8", "activation_scheme": "dynamic"}, quantise)


def int4_of(matrix, group):
    """The codes [N, K], the zero points and float16 scales [N, groups], and what they stand for."""
    groups = in_groups(matrix, group)
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((most - least) / 15).clamp(min=1e-5).half()
    zeros = (-least / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(-2), zeros[..., 0], scales[..., 0], ((codes - zeros) * scales).flatten(-2)


def awq(group):
    def quantise(matrix):
        codes, zeros, scales, exact = int4_of(matrix, group)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {
            "qweight": words_of(codes.T, order),
            "qzeros": words_of(zeros.T, order),
            "scales": scales.T,
        }, exact

    return Quantiser({"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, quantise)


def gptq(group, checkpoint_format="gptq"):
    def quantise(matrix):
        codes, zeros, scales, exact = int4_of(matrix, group)
        rows, cols = matrix.shape
        tensors = {
            "qweight": words_of(codes).T,
            "qzeros": words_of((zeros.T - int(checkpoint_format == "gptq")) % 16),
            "scales": scales.T,
            "g_idx": (torch.arange(cols) // (group if group > 0 else cols)).int(),
            "bias": torch.zeros(rows).half(),  # AutoGPTQ writes one whether or not the model has it
        }
        return tensors, exact

    settings = {"bits": 4, "group_size": group, "desc_act": False, "checkpoint_format": checkpoint_format}
    return Quantiser(settings, quantise, "quantize_config.json")


def fp4_of(groups, scales):
    """Bytes of two codes each, and what they stand for."""
    codes = ((groups / scales)[..., None] - FP4_VALUES).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), (FP4_VALUES[codes] * scales).flatten(-2)


def mxfp4():
    """transformers says what it stands for."""

    def quantise(matrix):
        groups = in_groups(matrix, 32)
        powers = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-100)
        blocks, scales = fp4_of(groups, powers.exp2())[0], (powers[..., 0] + 127).to(torch.uint8)
        exact = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T.cpu()
        return {"weight_blocks": blocks, "weight_scales": scales}, exact

    return Quantiser({"quant_method": "mxfp4"}, quantise)


def modelopt(algorithm):
    def as_fp8(matrix):
        scale = matrix.abs().max() / 448
        codes = (matrix / scale).to(FP8)
        return {
            "weight": codes,
            "weight_scale": scale,
            "input_scale": torch.tensor(1.0),
        }, codes.float() * scale

    def as_nvfp4(matrix):
        groups, overall = in_groups(matrix, 16), matrix.abs().max() / (6 * 448)
        scales = (groups.abs().amax(-1, keepdim=True) / (6 * overall)).clamp(min=2**-9).to(FP8)
        codes, exact = fp4_of(groups, scales.float() * overall)
        return {"weight": codes.flatten(-2), "weight_scale": scales[..., 0], "weight_scale_2": overall}, exact

    settings = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    return Quantiser(settings, as_fp8 if algorithm == "FP8" else as_nvfp4, "hf_quant_config.json")


def compressed_tensors(preset, stored_format, **changes):
    """That library writes the config and the tensors, and says what they stand for."""
    pytest.importorskip("compressed_tensors", reason="it writes these checkpoints")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = QuantizationArgs(**(scheme.weights.model_dump() | changes))
    compressor = BaseCompressor.get_value_from_registry(stored_format)

    def quantise(matrix):
        rows, cols = matrix.shape
        down, across = arguments.block_structure or (1, arguments.group_size or cols)
        blocks = matrix.reshape(rows // down, down, cols // across, across)
        least, most = blocks.amin((1, 3)), blocks.amax((1, 3))
        if arguments.strategy == "tensor":
            least, most = least.min(), most.max()
        state = {"weight": matrix}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(least.min(), most.max())
        scales, zeros = calculate_qparams(least, most, arguments, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=stored_format,
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    return Quantiser(config.model_dump(mode="json"), quantise)
