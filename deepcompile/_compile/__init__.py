"""From a Dynamo graph to the function that runs it."""
