from fedrobust.cli import as_process

as_process()
