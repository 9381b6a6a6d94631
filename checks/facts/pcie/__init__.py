"""What the PCI bus says about itself."""
