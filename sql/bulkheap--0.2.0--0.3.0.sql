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
