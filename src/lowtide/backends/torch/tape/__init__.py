"""Calls whose gradients autograd asks for later."""
