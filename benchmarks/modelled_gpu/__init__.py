"""The real engine, policy, drafters and wire over a modelled GPU. Every figure from it is **modelled**.

The host's time is what the real Python takes here, scaled to a measured host. Each kernel's time follows a roofline.
"""
