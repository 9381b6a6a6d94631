"""The sections of a hardware profile. A field left at None promises nothing."""
