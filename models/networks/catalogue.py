"""The network classes that a stored model can name."""

FAMILIES = {
    "convnet": "jostle.models.networks.convnet:ConvNet",
    "cifar_resnet": "jostle.models.networks.resnet:CifarResNet",
}
"""By name, because Flax is imported only when a model is built."""
