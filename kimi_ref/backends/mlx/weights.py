"""A loaded MLX model's weights, dequantised and under their released names."""

import re
from typing import Any

from torch import Tensor

from kimi_ref.backends.mlx.taps import golden_path, to_torch
from kimi_ref.errors import InputError
from kimi_ref.model import Kimi
from kimi_ref.weights.engine_weights import EngineWeights, join_kv_b
from kimi_ref.weights.names import parameter_of

_OF_QKV = re.compile(r"(.*\.)([qkv])(_proj|_conv\.conv)")


class MlxWeights(EngineWeights):
    def __init__(self, model: Kimi, network: Any, where: object) -> None:
        super().__init__(model.config, tower="vision_tower" in network)
        self.modules = {golden_path(path, model): m for path, m in network.named_modules()}
        self.where = where
        if (found := len(network.layers)) != model.config.text.layers:
            raise InputError(f"{where}: has {found} layers, the source {model.config.text.layers}")

    def _stored(self, path: str, leaf: str = "weight", expert: int | None = None) -> Tensor:
        import mlx.core as mx

        if path not in self.modules and (part := _OF_QKV.fullmatch(path)):  # K3 joins the three
            joined = f"{part[1]}qkv{part[3]}"
            if joined in self.modules:
                return self._stored(joined).chunk(3)["qkv".index(part[2])]
        module = self.modules.get(path, {})
        if leaf not in module:
            raise InputError(f"{self.where}: lacks {path}.{leaf}; is it of another model?")
        rows = slice(None) if expert is None else expert
        if leaf != "weight" or "scales" not in module:
            return to_torch(module[leaf][rows])
        parts = (module[key][rows] for key in ("weight", "scales", "biases") if key in module)
        layout = {key: getattr(module, key) for key in ("group_size", "bits", "mode")}
        return to_torch(mx.dequantize(*parts, **layout | {"dtype": mx.float32}))

    def read(self, name: str) -> Tensor:
        parameter, expert = parameter_of(name)
        if expert is not None:
            return self._stored(parameter.replace(".experts.", ".switch_mlp."), expert=expert)
        path, _, leaf = name.rpartition(".")
        owner = path.rpartition(".")[0]
        if path.endswith("kv_b_proj") and path not in self.modules:
            return join_kv_b(self._stored(f"{owner}.embed_q"), self._stored(f"{owner}.unembed_out"))
        if path.endswith("_conv1d"):
            return self._stored(path.replace("_conv1d", "_conv.conv")).mT
        if name.endswith("patch_embed.proj.weight"):
            return self._stored(path).permute(0, 3, 1, 2)
        if leaf == "e_score_correction_bias" and leaf in self.modules.get(owner, {}):
            return self._stored(owner, leaf)
        value = self._stored(path, leaf)
        return value.flatten() if leaf == "A_log" else value
