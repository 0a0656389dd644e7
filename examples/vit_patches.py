"""Show a vision transformer's patch features as colours. This downloads DINOv2 (90 MB)."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModel

import anypca

photos = torch.stack([torch.tensor(image[:420, 110:530]) for image in load_sample_images().images])
mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
pixels = ((photos / 255 - mean) / std).permute(0, 3, 1, 2)
with torch.no_grad():
    patches = AutoModel.from_pretrained("facebook/dinov2-small")(pixels).last_hidden_state[:, 1:]

# A stack of shape (photos, patches, features): each photo gets its own three components.
scores = anypca.fit(patches, 3, whiten=True).transform(patches)
colours = (1.5 * scores).sigmoid().reshape(-1, 30, 30, 3)

figure, axes = plt.subplots(2, 2, figsize=(7, 7), layout="constrained")
for ax, image in zip(axes.T.flat, [*photos, *colours], strict=True):
    ax.imshow(image)
    ax.set_axis_off()
figure.savefig("patches.png")
print("Saved patches.png")
