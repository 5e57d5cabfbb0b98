"""The recall lab: can steering make a model say an exact target, and then carry on?"""
