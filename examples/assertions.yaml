# fairlead test examples/assertions.yaml -f examples/shop
kind: Assertions
assertions:
  - from: internet
    reaches: shop/frontend
    ports: 80

  - from: shop/frontend
    reaches: shop/api
    ports: 8080

  - from: internet
    neverReaches: [shop/api, shop/db]

  - name: only the API reaches the database
    from: anyone
    exceptFrom: {namespace: shop, labels: {app: api}}
    neverReaches: shop/db

  - from: shop/*
    neverReaches: [internet, 192.168.0.0/16]
