"""Lists the recipes."""

import importlib
import pkgutil

import recipes

if __name__ == "__main__":
    print("Usage: python -m recipes.NAME [--help]\n")
    for module in pkgutil.iter_modules(recipes.__path__):
        if not module.ispkg and not module.name.startswith("_"):
            summary = (importlib.import_module(f"recipes.{module.name}").__doc__ or "").partition("\n")[0]
            print(f"  {module.name:<18}{summary}")
