"""Records a block's forward as a graph, with Dynamo, and knows when that graph still holds."""
