_target_: launchers.local.LocalLauncher
