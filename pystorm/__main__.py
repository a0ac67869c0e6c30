from pystorm.cli.main import main

main()
