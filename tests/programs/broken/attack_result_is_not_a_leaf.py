"""Measures how steep the loss is at an adversarial image. The attack returns a computed tensor,
which keeps no .grad."""
# source: https://github.com/BorealisAI/advertorch/issues/49
# symptom: raises AttributeError
# kind: none-gradient
import torch
import torch.nn.functional as F
from torch import nn


def one_step_attack(classifier, images, labels, budget):
    images = images.clone().requires_grad_()
    F.cross_entropy(classifier(images), labels).backward()
    shifted = images + budget * images.grad.sign()
    return shifted.clamp(0, 1)  # FIX: return shifted.clamp(0, 1).detach()


def steepness(classifier, images, labels):
    images.requires_grad_()
    F.cross_entropy(classifier(images), labels).backward()
    return images.grad.flatten(1).norm(dim=1)


torch.manual_seed(117)
classifier = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Softplus(), nn.Flatten(), nn.Linear(48, 4))
classifier.eval().requires_grad_(False)
images, labels = torch.rand(5, 1, 6, 6), torch.randint(4, (5,))

for budget in (0.01, 0.1):
    adversarial = one_step_attack(classifier, images, labels, budget)
    print(budget, steepness(classifier, adversarial, labels).mean().item())
