"""The backend "ringfold" of `torch.distributed`."""
