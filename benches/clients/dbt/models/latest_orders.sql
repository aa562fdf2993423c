{{ config(materialized='incremental', unique_key='reference') }}

SELECT reference, account_id, amount, payload, created_at FROM overlapping
