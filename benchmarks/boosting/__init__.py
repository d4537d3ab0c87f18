"""The default recipe for tables, beside CatBoost's and LightGBM's defaults."""
