\echo Use "ALTER EXTENSION bulkheap UPDATE" to load this file. \quit

CREATE FUNCTION bulkheap.load() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'load_library_wrapper';
CREATE OR REPLACE FUNCTION bulkheap.load_library() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bulkheap.load();
EXCEPTION WHEN OTHERS THEN
    -- A command on a plain heap table needs no library, and any other reports that it is missing.
    RETURN;
END
$$;

-- The view is replaced in place, since users' views may depend on it.
ALTER FUNCTION bulkheap.get_last_load() RENAME TO get_old_last_load;
CREATE FUNCTION bulkheap.get_last_load() RETURNS TABLE (
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'get_last_load_wrapper';
CREATE OR REPLACE VIEW bulkheap.last_load AS SELECT * FROM bulkheap.get_last_load();
DROP FUNCTION bulkheap.get_old_last_load(), bulkheap.get_last_load_details();
