"""The activations' specs say everything themselves."""
