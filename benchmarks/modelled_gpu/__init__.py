"""The real engine, policy, drafters and wire over a modelled GPU. Every figure from it is **modelled**.

The host's time is measured: it is the time that the real Python takes here. The device's time follows a roofline.
"""
