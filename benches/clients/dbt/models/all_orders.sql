{{ config(materialized='table') }}

SELECT reference, account_id, amount, payload, created_at FROM orders
UNION ALL
SELECT reference, account_id, amount, payload, created_at FROM incoming
