\echo Use "ALTER EXTENSION bulkheap UPDATE" to load this file. \quit

CREATE FUNCTION bulkheap.get_last_load_details() RETURNS TABLE (
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'last_load_details_wrapper';
CREATE OR REPLACE VIEW bulkheap.last_load AS
    SELECT * FROM bulkheap.get_last_load(), bulkheap.get_last_load_details();
