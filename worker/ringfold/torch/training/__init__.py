"""`ringfold.torch.Elastic`: gradients, buffers and loaders for the elastic loop."""
