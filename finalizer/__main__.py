from finalizer.cli.app import main

main()
