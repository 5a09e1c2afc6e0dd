"""A pretrained ResNet-18 as a Keras model, fine-tuned by `thinwire.run`.

    pip install huggingface_hub safetensors
    python examples/keras_resnet.py cifar10.npz

Each process builds the model from its own copy of the weights, so they are never sent. The checksum
in the server's first frame confirms that they are the server's.
"""

import os
import sys
from pathlib import Path

import keras
from keras import layers
from safetensors.numpy import load_file

import thinwire

PRETRAINED = os.environ.get("PRETRAINED", "timm/resnet18.a1_in1k")
"""A name on Hugging Face, or a folder with `model.safetensors`."""


def resnet18(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    """Return timm's ResNet-18 with a new head. It takes pixels from 0 to 255, at 64 px."""
    from huggingface_hub import hf_hub_download

    own = Path(PRETRAINED, "model.safetensors")
    weights = load_file(own if own.exists() else hf_hub_download(PRETRAINED, own.name))

    def unit(x: keras.KerasTensor, conv: str, norm: str, stride: int = 1) -> keras.KerasTensor:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        first = layers.Conv2D(kernel.shape[3], kernel.shape[:2], stride, use_bias=False)
        second = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = second(first(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        first.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        second.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    inputs = keras.Input(input_shape)
    x = layers.Resizing(64, 64)(layers.Rescaling(1 / 255)(inputs))
    x = layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.229**2, 0.224**2, 0.225**2])(x)
    x = layers.ReLU()(unit(x, "conv1", "bn1", 2))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        narrows = f"{name}.downsample.0.weight" in weights
        inner = layers.ReLU()(unit(x, f"{name}.conv1", f"{name}.bn1", 2 if narrows else 1))
        inner = unit(inner, f"{name}.conv2", f"{name}.bn2")
        if narrows:
            x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = layers.ReLU()(layers.Add()([inner, x]))
    x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(num_classes, activation="softmax")(x))


if __name__ == "__main__":
    run = thinwire.run(
        dataset=sys.argv[1],
        model=resnet18,
        nodes=4,
        partition="dirichlet(alpha=1)",
        optimizer="adam",
        learning_rate=2e-3,
        batch_size=32,
        local_steps=5,
        num_server_rounds=int(sys.argv[2]) if len(sys.argv) > 2 else 30,
        compression="auto",
        node_evaluation="none",
        evaluate_every=0,
    )
    print(run.rounds[["round", "accuracy", "total_bytes"]].tail(1))
