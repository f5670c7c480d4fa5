"""Gets each row loop into the graph once. The only home of private Dynamo APIs."""
