"""The only home of torch's private names, but for Dynamo's. The rest of jagfuse knows them by the names given here."""
