"""The building blocks of decoders and vision encoders."""
