# Claims ask for some of a device's memory, and get all of it if they name none.
shares: memory
