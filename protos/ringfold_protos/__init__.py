"""The contract between the coordinator and the workers. Users import its names from `ringfold`."""
