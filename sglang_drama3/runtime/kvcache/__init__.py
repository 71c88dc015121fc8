"""SGLang's radix cache and page allocator, adapted to a model with DeltaNet states."""
