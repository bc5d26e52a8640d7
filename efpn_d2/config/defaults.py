"""Our config keys. docs/config.md describes them for users."""

from detectron2.config import CfgNode

from efpn_d2.core.settings import CONFIG_VERSION


def add_efpn_config(cfg: CfgNode) -> None:
    """Add our keys to a Detectron2 config. None of Detectron2's own values change.

    Example:
        >>> cfg = get_cfg()
        >>> add_efpn_config(cfg)
        >>> cfg.MODEL.BACKBONE.NAME = "build_efpn_backbone"
    """
    pyramid = cfg.MODEL.EFPN = CfgNode()
    pyramid.TRUNK = "build_resnet_backbone"  # any registered backbone, or timm/<model>
    pyramid.IN_FEATURES = ["res2", "res3", "res4"]  # C2, C3, C4; they come out as p2, p3, p4
    pyramid.OUT_CHANNELS = 256  # c
    pyramid.NORM = "GN"  # "" for none
    pyramid.MBDB = True  # False makes the laterals plain 1×1 convolutions
    pyramid.ATTENTION = True
    pyramid.BOTTOM_UP = True
    pyramid.DILATIONS = [3, 2, 1]  # one MBDB branch each
    pyramid.BRANCH_CHANNELS = 0  # 0: every branch reads all c channels; n: each gets its own n
    pyramid.ATTENTION_REDUCTION = 16  # r
    pyramid.EXTRA_LEVELS = 0  # coarser levels on top, such as p5 and p6

    heads = cfg.MODEL.AERIAL_HEADS = CfgNode()
    heads.ROI_CANONICAL_SIZE = 128  # RoIs this large pool from p4, half as large from p3
    heads.MIN_OBJECTNESS = 0.0  # at test time, proposals under this probability skip the box head
    heads.CROWD_OBJECTNESS = 0.9  # and those over this one are kept even beyond the RPN's limits
    heads.HARD_NEGATIVES = False  # half of AerialRPN's background anchors are those that it rates highest
    heads.REFINE = False  # a second head refines and scores each box; an oriented model always has it
    heads.LABEL_OFFSET = False  # learn one shift from objects to their labels, which flips would turn into noise
    heads.OBJECTNESS_SHARE_TEST = 0.0  # the proposal stage's share in a score, which is a weighted geometric mean
    heads.ORIENTED_NMS_THRESH_TEST = 0.2  # in place of MODEL.ROI_HEADS.NMS_THRESH_TEST, for an oriented model

    guided = cfg.MODEL.GUIDED_ANCHORING = CfgNode()
    guided.SIGMA = 8.0  # σ: a level's typical anchor is σ strides wide
    guided.SHAPES_FROM_ANCHORS = False  # take σ and the sample shapes from MODEL.ANCHOR_GENERATOR
    guided.CENTER_RATIO = 0.2
    guided.IGNORE_RATIO = 0.5
    guided.LOCATION_THRESHOLD = 0.01
    guided.DEFORM_GROUPS = 4
    guided.LOCATION_LOSS_WEIGHT = 1.0
    guided.SHAPE_LOSS_WEIGHT = 1.0

    ours = cfg.EFPN = CfgNode()
    ours.VERSION = CONFIG_VERSION  # of these keys, for stored configs
    ours.CLASSES = []  # empty: those of the training data
    # True, False, or "auto": as the training labels are. None is False, and lets yacs merge any of the three.
    ours.ORIENTED = None
    ours.UPRIGHT_CLASSES = []  # in an oriented model, upright labels of these teach upright boxes
    ours.PRECISION = "auto"  # or fp32, bf16, fp16
    ours.BANDS = []  # those to read, from 1, with red, green and blue first; empty: all that the training images have
    ours.VALUE_RANGE = []  # black and white, for images of over 8 bits; empty: each image's own
    ours.RESOLUTION = []  # metres a pixel, or [finest, coarsest]; 0: never resample; empty: the training images'
    ours.HOLD_OUT = False  # divide a dataset with no splits that is in both DATASETS.TRAIN and DATASETS.TEST
    ours.CLUSTER_ANCHORS = False  # fit the anchors to the training boxes before the first step

    tiles = ours.TILES = CfgNode()
    tiles.SIZE = 1024
    tiles.OVERLAP = 200  # G
    tiles.MIN_VISIBLE = 0.7  # N: a smaller share of an object is ignored in training
    tiles.ADAPTIVE_SCALE = True
    tiles.BACKGROUND_SHARE = 0.1  # of training samples: empty tiles, or crops placed at random

    crops = ours.CROPS = CfgNode()
    crops.SIZE = 0  # above 0: train on crops around class-balanced objects, not on tiles
    crops.ZOOM = [0.7, 1.4]  # empty: around the finest test scale
    crops.MOSAIC = 0.0  # share of crops of small objects that are four crops of half the side
    crops.BY_OBJECTS = False  # a class with more objects comes up more often; False: each as often as any other

    augment = ours.AUGMENT = CfgNode()
    augment.QUARTER_TURNS = False  # all eight flips and turns, in place of INPUT.RANDOM_FLIP
    augment.ROTATION = 0.0  # share of crops turned by an arbitrary angle
    augment.UPRIGHT_ANGLE = 45.0  # the most degrees that upright labels are turned, since they then fit less well
    augment.COLOR = 0.0  # brightness, contrast and saturation vary by up to this share
    augment.TINT = 0.0  # gamma varies by up to this share, and a little from band to band
    augment.GREYING = 0.0  # share of samples that lose their colour
    augment.BLUR = 0.0  # share of samples that are blurred
    augment.BAND_SHUFFLE = 0.0  # share of samples whose three bands change places
    augment.GREY_INVERSION = 0.0  # share of grey samples that are made negatives
    augment.CHECK_CONTRAST = False  # make no negatives if the objects are always the brighter, or always the darker
    augment.CHECK_RADAR = False  # turn no samples if the images are radar's, and hold many objects

    solver = ours.SOLVER = CfgNode()
    solver.OPTIMIZER = "SGD"  # or AdamW
    solver.BASE_STEPS = 3600  # where SOLVER.MAX_ITER is 0: the steps for a small dataset, which grow with its size
    solver.TRUNK_LR_FACTOR = 1.0
    solver.MAX_GRADIENT_NORM = 0.0  # over all parameters together; 0 for no limit
    solver.AVERAGE_DECAY = 0.0  # above 0: evaluate and save a moving average of the weights
    solver.KEEP_CHECKPOINTS = 2

    test = ours.TEST = CfgNode()
    test.SCALES = [1.0]  # every scene is tiled at each of these; empty: fitted to the training objects
    test.FITTED_SCALES = []  # set with fitted scales. While SCALES are these, each answers only for its own sizes
    test.ENLARGING = 1.0  # a georeferenced image is enlarged by up to this, towards the finest of EFPN.RESOLUTION
    test.THRESHOLDS = []  # the least score that prediction reports, for each class; a run chooses them. Empty: 0.5
    test.DISCOUNT_PARTS = False  # lower the score of a detection inside a much larger one of its class
    test.FLIP = False  # also detect on the mirrored tiles
    test.BATCH = 0  # tiles at a time; 0 suits the device
    test.INT8 = False  # a run ends by calibrating int8 and checking it, and stores graphs that need no PyTorch
    test.PROTOCOL = ""  # dota-v1.0, dota-v1.5, voc or coco; empty: the dataset's own
