name: gandiva
