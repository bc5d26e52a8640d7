"""The network below the pyramid: any registered Detectron2 backbone, or any timm model with `features_only`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, ResNet
from torch import Tensor, nn

from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.images.bands import channel_order

RESNET, TIMM_PREFIX = "build_resnet_backbone", "timm/"
_STAGE_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}
_PROBE_SIDE = 64


def build_trunk(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """MODEL.EFPN.TRUNK, up to the last stage that the pyramid reads where it can be cut short."""
    name, wanted = cfg.MODEL.EFPN.TRUNK, cfg.MODEL.EFPN.IN_FEATURES
    is_timm = name.startswith(TIMM_PREFIX)
    if (is_timm or name == RESNET) and not (wanted and set(wanted) <= set(_STAGE_STRIDES)):
        raise UserError(f"MODEL.EFPN.IN_FEATURES must name stages from res2 to res5, not {wanted}.")
    if is_timm:
        return TimmTrunk(cfg)
    known = [key for key, _ in BACKBONE_REGISTRY if key != "build_efpn_backbone"]
    if name not in known:
        raise UserError(
            f"MODEL.EFPN.TRUNK {name} is neither a registered backbone nor timm/<model>.{suggestion(name, known)}"
        )
    trunk = BACKBONE_REGISTRY.get(name)(_resnet_config(cfg) if set(wanted) <= set(_STAGE_STRIDES) else cfg, input_shape)
    if not set(wanted) <= set(trunk.output_shape()):
        raise UserError(f"MODEL.EFPN.IN_FEATURES is {wanted}, but {name} gives {list(trunk.output_shape())}.")
    return trunk


def find_trunk(model: nn.Module) -> tuple[str, nn.Module] | None:
    """The trunk of one of our models or of a stock one, with its name in the model."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "bottom_up" or isinstance(module, ResNet | TimmTrunk):
            return name, module
    return None


def _resnet_config(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    resnet = cfg.MODEL.RESNETS
    resnet.OUT_FEATURES = cfg.MODEL.EFPN.IN_FEATURES
    if resnet.DEPTH in (18, 34):
        resnet.RES2_OUT_CHANNELS, resnet.NUM_GROUPS = 64, 1  # the only values these depths have
    if resnet.NUM_GROUPS * resnet.WIDTH_PER_GROUP > 1536:
        raise UserError(
            f"MODEL.RESNETS has {resnet.NUM_GROUPS} groups of width {resnet.WIDTH_PER_GROUP}, which is over a "
            "billion weights. ResNeXt 32x8d needs WIDTH_PER_GROUP 8."
        )
    return cfg


def import_timm() -> Any:
    try:
        import timm
    except ImportError:
        raise UserError("A timm trunk needs timm. Install it with `pip install timm`.") from None
    return timm


class TimmTrunk(Backbone):
    """A timm model whose features at strides 4 to 32 are called res2 to res5.

    It takes images as the config prepares them, and brings them to the channel order and pixel statistics of its
    own weights. Like a ResNet it follows MODEL.BACKBONE.FREEZE_AT, and MODEL.RESNETS.NORM FrozenBN.
    """

    own_mean: Tensor
    own_std: Tensor
    given_mean: Tensor
    given_std: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        timm, self.name = import_timm(), cfg.MODEL.EFPN.TRUNK.removeprefix(TIMM_PREFIX)
        if not timm.is_model(self.name):  # which also keeps a stored config from naming something to download
            raise UserError(f"timm has no model {self.name}.{suggestion(self.name, timm.list_models())}")
        self._out_features = list(cfg.MODEL.EFPN.IN_FEATURES)
        self._out_feature_strides = {name: _STAGE_STRIDES[name] for name in self._out_features}
        self.indices = self._find_stages(list(self._out_feature_strides.values()))
        self.layout = {"features_only": True, "out_indices": self.indices, "in_chans": len(cfg.MODEL.PIXEL_MEAN)}
        self.model = timm.create_model(self.name, **self.layout)
        self._out_feature_channels = dict(zip(self._out_features, self.model.feature_info.channels()))

        self.to_rgb = channel_order(len(cfg.MODEL.PIXEL_MEAN), cfg.INPUT.FORMAT)
        for name, values in (("given_mean", cfg.MODEL.PIXEL_MEAN), ("given_std", cfg.MODEL.PIXEL_STD)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[:, None, None], persistent=False)
        for name in ("mean", "std"):  # stored with the weights, since timm may change its own record
            of_rgb = 255 * torch.tensor(self.model.pretrained_cfg[name])
            of_all = torch.cat([of_rgb, of_rgb.mean().repeat(len(self.to_rgb) - 3)])
            self.register_buffer(f"own_{name}", of_all[:, None, None])

        if cfg.MODEL.RESNETS.NORM == "FrozenBN":
            timm.layers.freeze_batch_norm_2d(self.model)
        self._freeze(cfg.MODEL.BACKBONE.FREEZE_AT)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pixels = images * self.given_std + self.given_mean
        rgb = pixels[:, self.to_rgb]
        return dict(zip(self._out_features, self.model((rgb - self.own_mean) / self.own_std)))

    def tensors_from_timm(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This trunk's state from the classifier's file that timm publishes, which has other names and more layers."""
        source = {"state_dict": dict(tensors)}
        loaded = import_timm().create_model(self.name, pretrained=True, pretrained_cfg_overlay=source, **self.layout)
        state = {f"model.{name}": value for name, value in loaded.state_dict().items()}
        return state | {"own_mean": self.own_mean, "own_std": self.own_std}

    def _find_stages(self, strides: Sequence[int]) -> list[int]:
        """timm's index for each stride. The model must take any size, and give channels first."""
        try:
            with torch.device("meta"):
                whole = import_timm().create_model(self.name, features_only=True).eval()
                shapes = [feature.shape for feature in whole(torch.zeros(1, 3, _PROBE_SIDE, 2 * _PROBE_SIDE))]
        except (RuntimeError, AssertionError, ValueError, NotImplementedError) as error:
            raise UserError(f"timm's {self.name} gives no features for an image of any size: {error}") from None
        stages = zip(whole.feature_info.out_indices, shapes)
        found = {_PROBE_SIDE / shape[2]: index for index, shape in stages if shape[3] == 2 * shape[2]}
        if not set(strides) <= set(found):
            raise UserError(f"timm's {self.name} does not give channels-first features at strides {strides}.")
        return [found[stride] for stride in strides]

    def _freeze(self, stages: int) -> None:
        """Freeze the first `stages`, counting the stem; and whatever leads nowhere, or DDP would wait for it."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            features = self.eval()(torch.zeros(1, len(self.to_rgb), _PROBE_SIDE, _PROBE_SIDE))

            def leads_to(names: Sequence[str]) -> list[bool]:
                if not names:
                    return [False for _ in parameters]
                total = torch.stack([features[name].sum() for name in names]).sum()
                gradients = torch.autograd.grad(total, parameters, allow_unused=True, retain_graph=True)
                return [gradient is not None for gradient in gradients]

            used = leads_to(list(features))
            early = leads_to([name for name in features if self._out_feature_strides[name] <= 2**stages])
        for parameter, is_used, is_early in zip(parameters, used, early):
            parameter.requires_grad_(is_used and not is_early)
        self.train()
