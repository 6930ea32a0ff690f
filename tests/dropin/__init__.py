"""One scenario runs on the stock queue and on the guarded one, and the application must see the same."""
