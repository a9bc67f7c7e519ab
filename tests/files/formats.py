"""Serializes tables in the file formats under test."""

import csv
import io

import openpyxl


def format_csv(table, **dialect):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | dialect).writerows(table)
    return output.getvalue()


def format_xlsx(*tables):
    """Return a workbook with one sheet for each of `tables`, after an empty sheet."""
    workbook = openpyxl.Workbook()
    for table in tables:
        sheet = workbook.create_sheet()
        for row in table:
            sheet.append(row)
    output = io.BytesIO()
    workbook.save(output)
    return output.getvalue()
